"""The names that the parser options take: ours, vLLM's and LMDeploy's, each with ours."""

TOOL_CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen2d5", "qwen3"), "hermes"),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), "llama3"),
    "mistral": "mistral",
    **dict.fromkeys(("harmony", "openai", "gpt-oss"), "harmony"),
}
REASONING_PARSERS = {
    **dict.fromkeys(("think", "default", "qwen3", "qwen-qwq", "glm45", "olmo3"), "think"),
    **dict.fromkeys(("deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3"), "think"),
    "mistral": "mistral",
    **dict.fromkeys(("harmony", "openai_gptoss", "gpt-oss"), "harmony"),
    "none": "none",
}
