"""What the runner's messages mean. Where several fit one line, the first is taken."""

from typing import NamedTuple


class Meaning(NamedTuple):
    code: str
    pattern: str
    message: str  # may use the pattern's groups, as {0}, and the whole {line}
    remedy: str = ""


LESS_MEMORY = "Close apps, or export with a shorter context, the default recipe or a smaller model."

CAUSES = (
    Meaning(
        "low_memory_killer",
        r"^Kill(?:ing)? '.*' \(\d+\)",
        "Android's low-memory killer ended a process.",
        LESS_MEMORY,
    ),
    Meaning("out_of_gpu_memory", "OUT_OF_DEVICE_MEMORY", "The GPU ran out of memory.", LESS_MEMORY),
    Meaning(
        "out_of_memory",
        r"bad_alloc|OUT_OF_HOST_MEMORY|OutOfMemoryError|Memory allocation failed|[Oo]ut of memory",
        "The runner ran out of memory.",
        LESS_MEMORY,
    ),
    Meaning(
        "missing_model",
        r"Failed to open (?!midr|etdump|prompt)(.+): (No such file or directory|Permission denied)",
        "The program {0} could not be opened: {1}.",
        "Check --model_path. A relative path starts from the runner's folder.",
    ),
    Meaning(
        "truncated_pte",
        r"File size is too small\D+(\d+)\D+(\d+)",
        "The .pte is cut short: it has {1} of its {0} bytes.",
        "Copy it again, and check that the disk is not full.",
    ),
    Meaning(
        "missing_tokenizer",
        r"Failed to load (.+) as a Tiktoken",
        "The tokenizer {0} is missing, or is in no format that the runner reads.",
        "Check --tokenizer_path: it takes the model's tokenizer.json or tokenizer.model.",
    ),
    Meaning(
        "no_lookahead_engine",
        r"RE2 doesn't support lookahead",
        "The tokenizer's pattern has a look-ahead, and the runner lacks the regex engine for it.",
        "Build it with -DSUPPORT_REGEX_LOOKAHEAD=ON and link regex_lookahead, or use 03_build.",
    ),
    Meaning(
        "token_outside_vocabulary",
        r"out ?side of v[ao]cab",
        "A token is outside the tokenizer's vocabulary: {line}.",
        "Use the tokenizer of the model that was exported.",
    ),
    Meaning(
        "chunk_off_by_one",
        r"resize a (?:bounded|static) tensor with a maximum capacity of (\d+) elements to (\d+)",
        "The file takes {0} tokens in one call, but declares more, so the runner sent {1}.",
        "Export it with 02_export, which declares the true chunk, or keep prompts to {0} tokens.",
    ),
    Meaning(
        "prompt_too_long",
        r"num_prompt_tokens (\d+) >= max_\w+ (\d+)",
        "The prompt has {0} tokens, and the context holds {1}.",
        "Shorten the prompt, or export with a larger context_length.",
    ),
    Meaning(
        "context_overrun",
        r"start_pos: \d+ must be less|\(valid_resize\) is false",
        "The context is full: generation ran past the length that the file was exported for.",
        "Lower --max_new_tokens, so that the prompt and the answer fit together.",
    ),
    Meaning(
        "temperature_out_of_range",
        r"Temperature must be in \[0, 1\], got (-?[\d.]+)",
        "The temperature {0} is outside the runner's range.",
        "Use a temperature from 0 to 1.",
    ),
    Meaning(
        "no_vulkan_driver",
        r"Backend VulkanBackend is not available",
        "The runner has the Vulkan back end, but found no usable Vulkan driver.",
        "Install the GPU's Vulkan driver (`vulkaninfo` should list it), or run the XNNPACK file.",
    ),
    Meaning(
        "backend_not_registered",
        r"Backend (\w+) is not registered",
        "The file needs {0}, which this runner was built without.",
        "Use the .pte for the runner's back end, or build a runner with both in 03_build.",
    ),
    Meaning(
        "missing_operator",
        r"(?:Missing operator: \[\d+\] |kernel ')([\w:]+(?:\.\w*?out)?)",
        "The runner has no kernel for {0}.",
        "Build it with the LLM and quantized kernels, as 03_build does.",
    ),
    Meaning(
        "gpu_lost",
        r"DEVICE_LOST",
        "The GPU driver gave up on the work.",
        "Export with a smaller prefill_chunk, or run the XNNPACK file.",
    ),
    Meaning(
        "vulkan_error",
        r"(VK_ERROR_[A-Z_]+|Missing support for extension.{,80})",
        "The GPU's driver refused the work: {0}.",
        "Update the system, or run the XNNPACK file. If an extension is missing, try 4w.",
    ),
    Meaning(
        "not_executable",
        r"sh: .*Permission denied",
        "The shell may not run or open that file: {line}.",
        "Run `chmod +x` on the runner. On a phone, it must be under /data/local/tmp.",
    ),
    Meaning(
        "shell_syntax",
        r"sh: .*syntax error",
        "The shell did not understand the command: {line}.",
        "It reads a chat prompt's <| as a redirection. Send the prompt with --prompt_file.",
    ),
    Meaning(
        "cannot_start",
        r"CANNOT LINK|not executable: |loading shared libraries|UnsatisfiedLinkError"
        r"|sh: .*(?:not found|No such file|Exec format)",
        "The system could not start the runner: {line}.",
        "Check its path, and use one that was built for this target, as 03_build does.",
    ),
)

WARNINGS = (
    Meaning(
        "etdump_not_written",
        r"Failed to open etdump file",
        "No ETDump was written, because its file could not be opened.",
        "Give --etdump_path a folder that exists and can be written to.",
    ),
)

HARMLESS = (
    Meaning(
        "cpu_probe",
        r"Failed to open midr file|manual query on # of cpus dont match",
        "The runner probes for big and little cores in files that many systems lack.",
    ),
    Meaning(
        "tokenizer_probe",
        r"Error parsing json file|parse_error",
        "The runner tries the tokenizer as JSON first, then loads it in its own format.",
    ),
    Meaning(
        "regex_fallback",
        r"Error parsing '|Re2 failed to compile|invalid perl operator",
        "The tokenizer's pattern has a look-ahead, so a second regex engine takes it.",
    ),
    Meaning("mali_probe", r"large_page_conf", "Mali's driver looks for an optional setting."),
    Meaning(
        "seq_len_fallback",
        r"max_new_tokens not provided",
        "seq_len set the length. It counts the prompt too, which max_new_tokens does not.",
    ),
)
