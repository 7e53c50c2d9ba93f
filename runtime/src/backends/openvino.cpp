#include "backends/openvino.h"

#include <openvino/core/model.hpp>
#include <openvino/runtime/core.hpp>

#include "backends/onnxruntime.h"

namespace libfocus {
namespace {

constexpr ov::element::Type_t kTypes[] = {ov::element::f32, ov::element::i32, ov::element::i64,
                                          ov::element::u8, ov::element::boolean};

class Request : public Runner {
 public:
  explicit Request(ov::InferRequest request) : request_(std::move(request)) {}

  void bind(const Tensors& inputs, const Tensors& outputs, const Scratch&) override {
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const Tensor& tensor : *tensors) {
        const ov::Shape shape(tensor.shape.begin(), tensor.shape.end());
        request_.set_tensor(tensor.name,
                            ov::Tensor(kTypes[int(tensor.type())], shape, tensor.data));
      }
    }
    outputs_ = outputs;
  }

  void run(void*) override {
    request_.infer();
    for (const Tensor& output : outputs_) {  // OpenVINO refuses to grow one, but will shrink it
      const ov::Shape shape = request_.get_tensor(output.name).get_shape();
      output.require_shape({shape.begin(), shape.end()});
    }
  }

 private:
  ov::InferRequest request_;
  Tensors outputs_;
};

class CompiledGraph : public Graph {
 public:
  explicit CompiledGraph(ov::CompiledModel model) : model_(std::move(model)) {}
  std::unique_ptr<Runner> runner() override {
    return std::make_unique<Request>(model_.create_infer_request());
  }

 private:
  ov::CompiledModel model_;
};

void take_one_tile(ov::Model& model) {
  std::map<ov::Output<ov::Node>, ov::PartialShape> shapes;
  for (const ov::Output<ov::Node>& port : model.inputs())
    if (port.get_partial_shape().size() > 1) (shapes[port] = port.get_partial_shape())[0] = 1;
  model.reshape(shapes);
}

// OpenVINO's own files carry this mark. Without it, it keeps a second, widened copy.
void mark_narrow_weights(ov::Model& model) {
  for (const std::shared_ptr<ov::Node>& node : model.get_ops()) {
    if (node->get_type_name() != std::string_view("Convert")) continue;
    const ov::Output<ov::Node> input = node->input_value(0);
    const ov::element::Type type = input.get_element_type();
    if (input.get_node()->get_type_name() == std::string_view("Constant") &&
        (type == ov::element::bf16 || type == ov::element::f16))
      node->get_rt_info()["decompression_0"] = "";
  }
}

}  // namespace

bool cpu_has_bf16() {
  const std::vector<std::string> has = ov::Core().get_property("CPU", ov::device::capabilities);
  return std::count(has.begin(), has.end(), "BF16");
}

Backend load_openvino(const Folder& folder, bool bf16, int threads) {
  const Manifest& manifest = folder.manifest;
  if (manifest.precision == "fp16")
    throw Unavailable("OpenVINO would compute this folder in fp32. Use onnxruntime.");
  // A GPU's bf16 folder runs on any CPU, or exporting it there could not verify it.
  const bool widened = manifest.precision == "bf16" && !bf16;
  if (widened && manifest.target == "cpu")
    throw Unavailable("This CPU has no bf16. Export without --precision, or in fp32.");

  ov::Core core;
  const std::string version = ov::get_openvino_version().buildNumber;
  const std::string device = core.get_property("CPU", ov::device::full_name);
  Backend backend{{}, bf16 || widened ? "bf16" : "fp32", {}, false, {}};
  backend.description = text("OpenVINO ", version.substr(0, version.find('-')), ", ",
                             device.substr(0, device.find_last_not_of(' ') + 1), ", ",
                             backend.precision, widened ? " weights widened to fp32" : "");
  for (const std::string& name : manifest.graphs()) {
    if (name == kSampler) continue;
    const std::shared_ptr<ov::Model> model = core.read_model((folder.path / name).string());
    manifest.encoder ? take_one_tile(*model) : mark_narrow_weights(*model);
    const bool narrow = bf16 && name != kImageTokenizer;
    ov::AnyMap settings{
        ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY),
        ov::hint::inference_precision(narrow ? ov::element::bf16 : ov::element::f32)};
    if (!narrow)  // or integer weights would round the activations too, which AVX2 cannot run
      settings.insert(ov::hint::dynamic_quantization_group_size(0));
    if (threads) settings.insert(ov::inference_num_threads(threads));
    backend.graphs[name] =
        std::make_shared<CompiledGraph>(core.compile_model(model, "CPU", settings));
  }
  const char* other = manifest.encoder ? kSelection : kSampler;
  backend.graphs[other] = open_onnxruntime_graph(folder, other, threads);
  return backend;
}

}  // namespace libfocus
