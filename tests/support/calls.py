from concurrent.futures import ThreadPoolExecutor


def generate_at_once(client, cases):
    """`cases` are pairs of a prompt and options."""
    with ThreadPoolExecutor(len(cases)) as threads:
        return list(threads.map(lambda case: client.generate(case[0], **case[1]), cases))
