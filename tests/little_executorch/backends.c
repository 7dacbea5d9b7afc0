const char *features(void) {
  return ""
#if BUILD_VULKAN
         "VulkanBackend "
#endif
#if BUILD_XNNPACK
         "XnnpackBackend "
#endif
#if ENABLE_LOGGING
         "Resetting threadpool"
#endif
      ;
}
