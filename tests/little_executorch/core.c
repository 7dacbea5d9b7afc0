#if __has_include(<ATen/cpu/vec/vec.h>)
#error "Only the targets that ask for them may see the headers of torch."
#endif
const char *flags(void) { return "prompt_file etdump_path"; }
