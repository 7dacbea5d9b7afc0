#error "ExecuTorch has a partial copy of c10. Kernels must find the one in torch first."
