/* Stands in for the Android build of llama_main. It holds the strings that the real one does,
   and becomes llama_main.py, which does real inference with the wheel. */
#include <unistd.h>

__attribute__((used)) static const char marks[] =
    "VulkanBackend XnnpackBackend prompt_file etdump_path Resetting threadpool"
#if TRACING
    " ETDump file written to"
#endif
    ;

int main(int argc, char **argv) {
  char *command[64] = {PYTHON, SCRIPT, TRACING ? "tracing" : "plain"};
  for (int i = 1; i < argc && i < 60; i++) command[i + 2] = argv[i];
  return execv(PYTHON, command);
}
