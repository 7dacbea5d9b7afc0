int dump(void) { return 0; }
