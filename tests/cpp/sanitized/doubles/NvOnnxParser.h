#pragma once

#include "NvInfer.h"

namespace nvonnxparser {

struct IParser {
  bool parseFromFile(const char* path, int) { return network.graph = path, true; }
  nvinfer1::INetworkDefinition& network;
};

inline IParser* createParser(nvinfer1::INetworkDefinition& network, nvinfer1::ILogger&) {
  return new IParser{network};
}

}  // namespace nvonnxparser
