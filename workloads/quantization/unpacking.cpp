#include "offsim/workloads/quantization/unpacking.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <tuple>
#include <utility>

namespace offsim {
namespace {

// bitsandbytes 0.51 multiplies up to this many rows by the packed matrix on every GPU.
constexpr std::int64_t kMostPackedRows = 4;

struct OperatorChain {
  std::string_view dtype;
  int operators;
  double traffic;  // bytes read and written, for each element
  double peak;     // bytes of temporaries, for each element
};

// Counted on a CPU in diffusers 0.43's dequantize_gguf_tensor, with the cast to bfloat16 that follows it.
constexpr OperatorChain kOperatorChains[] = {
    {"iq4_nl", 6, 38.6, 12.0}, {"iq4_xs", 14, 39.4, 12.2}, {"q8_0", 2, 7.1, 4.0},   {"q5_1", 18, 39.3, 10.0},
    {"q5_0", 19, 39.2, 10.0},  {"q4_1", 5, 14.6, 5.0},     {"q4_0", 6, 14.6, 4.0},  {"q6_k", 11, 23.1, 5.1},
    {"q5_k", 24, 23.4, 7.2},   {"q4_k", 19, 15.2, 5.2},    {"q3_k", 21, 25.7, 5.3}, {"q2_k", 9, 15.1, 5.2}};

const OperatorChain* find_operator_chain(std::string_view dtype) {
  const auto* found = std::ranges::find(kOperatorChains, dtype, &OperatorChain::dtype);
  return found == std::end(kOperatorChains) ? nullptr : found;
}

// The part of a matrix that one kernel reads.
struct Operand {
  TensorId tensor;
  std::int64_t elements = 0;
  Bytes stored;
  Bytes computed;
  std::int32_t experts = 0;  // as in Kernel
};

class PassRewriter {
 public:
  PassRewriter(Workload& workload, const StoredMatrices& matrices)
      : workload_(workload), matrices_(matrices) {}

  void rewrite(Pass& pass) {
    std::int32_t first_spare = 0;
    for (const Step& step : pass.steps) {
      if (const auto* allocate = std::get_if<step::Allocate>(&step))
        first_spare = std::max(first_spare, allocate->slot + 1);
    }
    for (Step& step : pass.steps) {
      spare_ = first_spare;
      if (auto* run = std::get_if<step::Run>(&step)) {
        for (const TensorId id : run->reads) {
          if (matrices_.contains(id)) prepare(*run, id);
        }
      }
      steps_.push_back(std::move(step));
      std::ranges::move(std::exchange(cast_back_, {}), std::back_inserter(steps_));
      while (spare_ > first_spare) steps_.emplace_back(step::Free{--spare_});
    }
    pass.steps = std::exchange(steps_, {});
  }

 private:
  [[nodiscard]] Operand operand_of(const Kernel& kernel, TensorId id) const {
    const Tensor& tensor = workload_.tensors[id];
    const StoredMatrix& matrix = matrices_.at(id);
    const std::int64_t width = tensor.bytes.count() / tensor.elements;
    std::int64_t elements = tensor.elements;
    const bool is_product = kernel.kind == KernelKind::Matmul;
    if (kernel.experts > 0 && is_product) {
      elements = std::min(elements, (Bytes(kernel.experts) * kernel.shape[2] * kernel.shape[3]).count());
    } else if (kernel.bytes < tensor.bytes) {  // it reads a slice, or gathers some rows
      const Bytes part = is_product ? Bytes(kernel.shape[0]) * kernel.shape[2] * kernel.shape[3]
                                    : Bytes(kernel.bytes.count() / width / 2);
      elements = std::min(elements, part.count());
    }
    return {id, elements, matrix.format.bytes(elements, matrix.columns), Bytes(elements) * width,
            kernel.experts};
  }

  void prepare(step::Run& run, TensorId id) {
    const Kernel kernel = workload_.kernels[run.kernel];
    if (kernel.op == "embedding") return;  // it unpacks only the rows that it looks up
    const WeightFormat& format = matrices_.at(id).format;
    const Operand operand = operand_of(kernel, id);
    const bool is_product = kernel.kind == KernelKind::Matmul;
    switch (format.unpacking) {
      case Unpacking::Cast:
        convert("_to_copy", operand, true);
        if (format.bits < 16) cast_back_.push_back(steps_.back());
        return;
      case Unpacking::Scale:
        return convert("dequantize", operand, true);
      case Unpacking::Kernel:
        if (!is_product || kernel.shape[0] > 1 || kernel.shape[1] > kMostPackedRows)
          return convert("dequantize", operand, false);
        run.kernel = added(reading_packed(kernel, operand, "gemv_4bit"));
        return;
      case Unpacking::Operators:
        return run_operators(operand, format.dtype);
      case Unpacking::InProduct:
        run.kernel = added(reading_packed(kernel, operand, "quantized_" + kernel.op));
        return;
      case Unpacking::None:
        if (!is_product) return convert("dequantize", operand, true);
        run.kernel = added(narrow_product(kernel, operand, format));
        return;
    }
  }

  static Kernel reading_packed(Kernel kernel, const Operand& operand, std::string op) {
    kernel.op = std::move(op);
    kernel.bytes = std::max(kernel.bytes, operand.computed) - operand.computed + operand.stored;
    kernel.measured.reset();
    return kernel;
  }

  // Quantises the input in one kernel, as vLLM and compiled torchao do.
  Kernel narrow_product(const Kernel& kernel, const Operand& operand, const WeightFormat& format) {
    const std::int64_t inputs = (Bytes(kernel.shape[0]) * kernel.shape[1] * kernel.shape[3]).count();
    const Bytes narrow =
        Bytes::rounded(std::ceil(static_cast<double>(inputs) * static_cast<double>(format.bits) / 8));
    const Bytes wide = Bytes(inputs) * (kernel.dtype == "float32" ? 4 : 2);
    steps_.emplace_back(step::Allocate{spare_++, narrow});
    steps_.emplace_back(step::Run{
        added({.op = "quantize", .dtype = kernel.dtype, .shape = {inputs}, .bytes = wide + narrow}), {}});
    Kernel product = reading_packed(kernel, operand, "_scaled_mm");
    product.dtype = format.dtype;
    product.bytes = std::max(product.bytes - wide + narrow, operand.stored);
    return product;
  }

  // PyTorch's cast has operands of two types, and so no wide loads.
  void convert(const char* op, const Operand& operand, bool strided) {
    steps_.emplace_back(step::Allocate{spare_++, operand.computed});
    launch(op, operand, operand.stored + operand.computed, strided);
  }

  // A few operators each write a temporary for the whole matrix, and the others work on its scales.
  void run_operators(const Operand& operand, std::string_view dtype) {
    const OperatorChain* known = find_operator_chain(dtype);
    const OperatorChain& chain = known != nullptr ? *known : kOperatorChains[0];
    const auto elements = static_cast<double>(operand.elements);
    const double between =
        std::max(0.0, chain.traffic * elements - (operand.stored + operand.computed).real());
    const int large =
        std::clamp(static_cast<int>(std::lround(between / std::max(1.0, chain.peak * elements))), 1,
                   chain.operators - 1);
    const Bytes temporary = Bytes::rounded(between / 2 / large);
    for (int small = large + 1; small < chain.operators; ++small)
      launch("unpack_scales", operand, Bytes(0), true);
    const std::int32_t result = spare_++;
    Bytes input = operand.stored;
    for (int index = 0; index <= large; ++index) {
      const bool is_last = index == large;
      const Bytes output = is_last ? operand.computed : temporary;
      steps_.emplace_back(step::Allocate{is_last ? result : spare_ + index % 2, output});
      launch(is_last ? "dequantize" : "unpack", operand, input + output, true);
      if (index > 0) steps_.emplace_back(step::Free{spare_ + (index - 1) % 2});
      input = output;
    }
  }

  void launch(const char* op, const Operand& operand, Bytes traffic, bool strided) {
    const Kernel kernel{.op = op,
                        .dtype = workload_.tensors[operand.tensor].dtype,
                        .shape = {traffic > Bytes(0) ? operand.elements : 1},
                        .bytes = traffic,
                        .strided = strided,
                        .experts = operand.experts};
    steps_.emplace_back(step::Run{added(kernel), {operand.tensor}});
  }

  KernelId added(const Kernel& kernel) {
    const auto [entry, is_new] =
        kernels_.try_emplace({kernel.op, kernel.dtype, kernel.shape, kernel.bytes, kernel.experts});
    if (is_new) entry->second = workload_.kernels.add(kernel);
    return entry->second;
  }

  Workload& workload_;
  const StoredMatrices& matrices_;
  std::vector<Step> steps_;
  std::vector<Step> cast_back_;  // diffusers' hook narrows the weight again after its layer
  std::int32_t spare_ = 0;       // the next slot that the recording does not use
  std::map<std::tuple<std::string, std::string, std::vector<std::int64_t>, Bytes, std::int32_t>, KernelId>
      kernels_;
};

}  // namespace

void store_matrices(Workload& workload, ComponentId component, const StoredMatrices& matrices) {
  PassRewriter rewriter(workload, matrices);
  for (const PassId pass : every_pass_of(workload, component)) rewriter.rewrite(workload.passes[pass]);
  for (const auto& [id, matrix] : matrices) {
    Tensor& tensor = workload.tensors[id];
    tensor.bytes = matrix.format.bytes(tensor.elements, matrix.columns);
    tensor.dtype = matrix.format.dtype;
  }
}

bool has_unpacking_operators(std::string_view dtype) { return find_operator_chain(dtype) != nullptr; }

}  // namespace offsim
