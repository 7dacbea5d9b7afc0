/* Holds the marks that a build is refused without. That they are the right ones is tested on a
   real llama_main, not here. */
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
