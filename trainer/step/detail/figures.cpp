#include "trainer/step/detail/figures.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <span>

#include "device/transfer.h"

namespace meshtrain::trainer {

void Figures::add(const std::string& name, at::Tensor scalar) {
  device_names_.push_back(name);
  on_device_.push_back(std::move(scalar));
}

void Figures::add(const std::string& name, double value) {
  host_names_.push_back(name);
  on_host_.push_back(value);
}

void Figures::all_gather(const parallel::Group& group) {
  const at::Tensor from_host = at::from_blob(on_host_.data(), {std::ssize(on_host_)}, at::kDouble);
  const at::Tensor own =
      at::cat({at::stack(on_device_), device::upload(from_host, on_device_.at(0).device())});
  all_ = group.stack(own).cpu().t();
  sums_ = all_.sum(1);
}

int64_t Figures::row_of(const std::string& name) const {
  const int64_t row = std::ranges::find(device_names_, name) - device_names_.begin();
  if (row < std::ssize(device_names_)) return row;
  return row + (std::ranges::find(host_names_, name) - host_names_.begin());
}

double Figures::sum(const std::string& name) const { return sums_[row_of(name)].item<double>(); }

double Figures::max(const std::string& name) const { return std::ranges::max(by_rank(name)); }

std::vector<double> Figures::by_rank(const std::string& name) const {
  return to_vector(all_[row_of(name)]);
}

std::vector<double> to_vector(const at::Tensor& values) {
  const at::Tensor dense = values.cpu().contiguous();
  const std::span elements(dense.const_data_ptr<double>(), dense.numel());
  return {elements.begin(), elements.end()};
}

}  // namespace meshtrain::trainer
