"""Draws prompts and combinations of options."""

MODES = ("greedy", "sample", "beam", "beam_sample", "lookup", "assistant")


def draw_prompt(rng, vocab_size, length=None):
    """From few tokens, so that n-grams repeat. The special ones are among them."""
    alphabet = [0, 1, 2, *rng.sample(range(3, vocab_size), 12)]
    return rng.choices(alphabet, k=length or rng.choice([1, 2, 7, 15, 16, 17, 33, 70]))


def draw_options(rng, prompt, likely, vocab_size, mode=None, *, has_encoder=False, most=20):
    """`likely` are tokens that the model tends to produce here, so that options about tokens have an effect."""
    mode = mode or rng.choice(MODES)
    options = {"max_new_tokens": rng.randint(1, most)}

    def maybe(chance, **values):
        for name, value in values.items():
            if rng.random() < chance:
                options[name] = value

    def some(count):
        return rng.sample(sorted(set(likely)), min(count, len(set(likely))))

    def run():
        start = rng.randrange(len(likely))
        return likely[start : start + rng.randint(1, 3)]

    if mode in ("sample", "beam_sample") or (mode in ("lookup", "assistant") and rng.random() < 0.5):
        options |= {"do_sample": True, "seed": rng.choice([0, rng.getrandbits(32)])}
        maybe(0.5, temperature=rng.choice([0.2, 0.7, 1.5]), top_k=rng.choice([0, 3, 20, 10**6]))
        maybe(0.25, top_p=rng.choice([0.3, 0.9]), min_p=0.1, typical_p=0.8, epsilon_cutoff=0.01, eta_cutoff=0.02)
        maybe(0.15 * (mode != "beam_sample"), top_h=0.5)
        maybe(0.3, num_return_sequences=rng.randint(2, 3))
    if mode in ("beam", "beam_sample"):
        options["num_beams"] = rng.randint(3, 5)
        maybe(0.5, length_penalty=rng.choice([-1.0, 0.0, 0.6, 2.0]), early_stopping=rng.choice([True, False, "never"]))
        maybe(0.5, num_return_sequences=rng.randint(2, 3))
    if mode == "lookup":
        options |= {"prompt_lookup_num_tokens": rng.randint(1, 8), "max_matching_ngram_size": rng.randint(1, 3)}
    if mode == "assistant":
        options |= {"use_assistant": True, "assistant_confidence_threshold": rng.choice([0.0, 0.4])}

    maybe(0.5, eos_token_id=some(rng.randint(1, 3)))
    maybe(0.15, min_new_tokens=rng.randint(1, options["max_new_tokens"]), renormalize_logits=True)
    maybe(0.15, repetition_penalty=rng.choice([0.7, 1.4]), encoder_repetition_penalty=rng.choice([0.8, 1.5]))
    maybe(0.15, no_repeat_ngram_size=rng.randint(1, 3), encoder_no_repeat_ngram_size=rng.randint(1, 3))
    maybe(0.15, bad_words_ids=[run(), [prompt[-1], likely[0]], [likely[-1], 5]], remove_invalid_values=True)
    maybe(0.15, sequence_bias=[[run(), rng.uniform(-4, 4)] for _ in range(3)])
    # BART forces token 1 at the end, and could take none if that were suppressed.
    maybe(0.15, suppress_tokens=[token for token in some(2) if token != 1], begin_suppress_tokens=[max(likely[0], 2)])
    # Together with remove_invalid_values this can overflow, on which generate() raises.
    maybe(0.1 * ("remove_invalid_values" not in options), exponential_decay_length_penalty=(rng.randint(0, 4), 1.5))
    if "suppress_tokens" not in options and "begin_suppress_tokens" not in options:
        maybe(0.15, forced_bos_token_id=rng.randrange(vocab_size), forced_eos_token_id=rng.randrange(vocab_size))
    if rng.random() < 0.2:
        options["guidance_scale"] = rng.choice([0.5, 1.5, 3.0])
        maybe(1 if has_encoder else 0.7, negative_prompt_ids=draw_prompt(rng, vocab_size, rng.randint(1, 20)))
    maybe(0.3, logprobs=rng.randint(0, 3))
    return options
