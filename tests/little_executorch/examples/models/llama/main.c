#include <stdio.h>

const char *flags(void), *features(void);
int run(void), dump(void);

int main(void) {
  printf("%s %s\n", flags(), features());
#ifdef ET_EVENT_TRACER_ENABLED
  printf("ETDump file written to %d\n", dump());
#endif
  return run();
}
