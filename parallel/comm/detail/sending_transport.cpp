#include "parallel/comm/detail/sending_transport.h"

#include <ATen/ops/add.h>

#include <future>

#include "io/hash.h"

namespace meshtrain::parallel {

Wait SendingTransport::all_gather(const at::Tensor& all, const at::Tensor& own) {
  Wait wait =
      post(for_each_other([&](int) { return own; }),
           for_each_other([&](int rank) { return all[rank]; }), next_tag("all-gather", own));
  all[rank_].copy_(own);
  return wait;
}

Wait SendingTransport::reduce_scatter(const at::Tensor& own, const at::Tensor& all) {
  const at::Tensor others = own.new_empty({size_ - 1, own.numel()});
  const Wait wait =
      post(for_each_other([&](int rank) { return all[rank]; }),
           for_each_other([&](int rank) { return others[(rank_ + size_ - 1 - rank) % size_]; }),
           next_tag("reduce-scatter", own));
  return [wait, own, mine = all[rank_], others] {
    wait();
    add_in_order(own, mine, others);
  };
}

int SendingTransport::next_tag(std::string_view operation, const at::Tensor& own) {
  const uint64_t hash = io::hash(operation, (++collectives_ << 40U) ^ own.nbytes());
  return 1 + static_cast<int>(hash % INT32_MAX);
}

std::vector<Message> SendingTransport::for_each_other(
    c10::function_ref<at::Tensor(int)> of_rank) const {
  std::vector<Message> messages;
  messages.reserve(size_ - 1);
  for (int step = 1; step < size_; ++step)
    messages.push_back({.tensor = of_rank(peer(step)), .peer = peer(step)});
  return messages;
}

void add_in_order(const at::Tensor& sum, const at::Tensor& first, const at::Tensor& others) {
  const bool widens = others.size(0) > 1 && sum.scalar_type() == at::kBFloat16;
  at::Tensor running = widens ? first.to(at::kFloat) : sum;
  at::add_out(running, widens ? running : first, others[0]);
  for (int64_t i = 1; i < others.size(0); ++i) running.add_(others[i]);
  if (widens) sum.copy_(running);
}

Wait run_in_background(c10::ThreadPool& thread, std::function<void()> work) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  thread.run([task] { (*task)(); });
  return [done = task->get_future().share()] { done.get(); };
}

}  // namespace meshtrain::parallel
