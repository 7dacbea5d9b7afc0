"""OpenAI-compatible endpoints: our server, vLLM on Cloud AI 100, and a client that measures any."""
