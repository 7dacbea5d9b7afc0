"""The measured run of Arm's learning path, as it is printed there. A quotation, not a result."""

LABEL = "quoted from Arm: Llama 3.2 1B · tutorial · vulkan · their phone"
PROMPT = "What is the capital of France?"
METRICS = {
    "load_seconds": 3.033,
    "prompt_tokens": 7,
    "generated_tokens": 112,
    "prefill_seconds": 0.157,
    "prefill_tokens_per_second": 44.586,
    "decode_seconds": 3.760,
    "decode_tokens_per_second": 29.787,
    "total_seconds": 3.917,
    "overall_tokens_per_second": 28.593,
    "time_to_first_token_seconds": 0.157,
    "sampling_seconds": 0.190,
    "peak_rss_mib": 2404.8,
}
