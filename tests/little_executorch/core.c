const char *flags(void) { return "prompt_file etdump_path"; }
