/* Stands in for the Android build of llama_main. It is marked with what it can do, which is
   XNNPACK alone, and becomes llama_main.py, which runs ExecuTorch's Python runtime. */
#include <unistd.h>

__attribute__((used)) static const char marks[] =
    "XnnpackBackend prompt_file etdump_path Resetting threadpool"
#if TRACING
    " ETDump file written to"
#endif
    ;

int main(int argc, char **argv) {
  char *command[64] = {PYTHON, SCRIPT, TRACING ? "tracing" : "plain"};
  for (int i = 1; i < argc && i < 60; i++) command[i + 2] = argv[i];
  return execv(PYTHON, command);
}
