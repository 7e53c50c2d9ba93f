// What the doubles share. A broken rule aborts, since no real library would say so.

#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace doubles {

void require(bool holds, const char* rule);
void require_on_device(const void* address, size_t bytes);

std::string setting(const std::string& name);
// True once, after as many calls as the test asked to let through.
bool fails(const std::string& call);

void enqueue(cudaStream_t stream, const char* kind, std::function<void()> work);
bool is_capturing(cudaStream_t stream);
bool is_spoilt(cudaStream_t stream);  // its capture, as by another thread's wait for the whole GPU

}  // namespace doubles
