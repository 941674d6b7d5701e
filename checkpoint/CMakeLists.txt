meshtrain_library(checkpoint TORCH
  SOURCES attachments.cpp checkpointer.cpp dequantized.cpp export.cpp folder.cpp hdf5.cpp hugging_face.cpp
    index.cpp manifest.cpp model_state.cpp multimodal.cpp reader.cpp retention.cpp safetensors.cpp writer.cpp
  USES data models parallel
  LINKS HDF5::HDF5)
