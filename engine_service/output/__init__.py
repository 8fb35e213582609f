"""What a request produces: tokens, text and logprobs."""
