meshtrain_library(data
  SOURCES corpus.cpp sample_order.cpp text.cpp token_file.cpp tokenizer.cpp
  USES diagnostics io
  LINKS "${SENTENCEPIECE_LIBRARY}" nlohmann_json::nlohmann_json)
target_include_directories(meshtrain_data SYSTEM PRIVATE "${SENTENCEPIECE_INCLUDE_DIR}")
