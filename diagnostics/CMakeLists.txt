# Kept apart from LibTorch, whose wheel carries a version of fmt that spdlog must not see.
meshtrain_library(diagnostics COLD SOURCES log.cpp progress_bar.cpp stamp.cpp text.cpp
  LINKS spdlog::spdlog PkgConfig::utf8proc)
