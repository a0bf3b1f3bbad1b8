"""Run an fp32 model in fp16, where that is known to be harmless."""
