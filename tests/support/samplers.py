"""DRY and XTC, which transformers lacks, written the slow and plain way as processors for generate()."""

import torch


def dry_biases(history, pieces, options):
    breakers = [breaker.encode() for breaker in options.dry_sequence_breakers]

    def ends_breaker(place):
        text, size = b"".join(pieces[token] for token in history[: place + 1]), len(pieces[history[place]])
        return any(text[: len(text) - back].endswith(breaker) for breaker in breakers for back in range(size))

    unbroken = next((back for back in range(len(history)) if ends_breaker(len(history) - 1 - back)), len(history))
    window = history if options.dry_penalty_last_n < 0 else history[-options.dry_penalty_last_n :]
    biases = {}
    for place, token in enumerate(window[1:], 1):
        lengths = range(min(place, unbroken) + 1)
        length = max(each for each in lengths if window[place - each : place] == window[len(window) - each :])
        if length >= options.dry_allowed_length and not any(breaker in pieces[token] for breaker in breakers):
            penalty = options.dry_multiplier * options.dry_base ** (length - options.dry_allowed_length)
            biases[token] = min(biases.get(token, 0), -penalty)
    return biases


def dry_processor(pieces, options):
    def process(input_ids, scores):
        scores = scores.clone()
        for history, row in zip(input_ids.tolist(), scores, strict=True):
            for token, bias in dry_biases(history, pieces, options).items():
                row[token] += bias
        return scores

    return process


def xtc_processor(threshold):
    def process(_, scores):
        scores = scores.clone()
        for row in scores:
            probabilities, tokens = row.softmax(-1).sort(descending=True)
            row[tokens[probabilities >= threshold][:-1]] = -torch.inf
        return scores

    return process
