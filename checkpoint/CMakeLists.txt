meshtrain_library(checkpoint TORCH
  SOURCES folder.cpp hdf5.cpp index.cpp manifest.cpp reader.cpp safetensors.cpp writer.cpp
  USES parallel
  LINKS HDF5::HDF5)
