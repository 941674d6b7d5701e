meshtrain_library(io SOURCES file.cpp hash.cpp USES diagnostics LINKS PkgConfig::xxhash)
