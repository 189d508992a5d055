// The routing plan, where the gather does not make it in passing.
#pragma once

#include "common/overlap.cuh"
#include "moe/router.cuh"

namespace tilesieve::moe {

__global__ void __launch_bounds__(kPassThreads) count_routes(const __grid_constant__ Ranking ranking) {
  const int experts = ranking.routes.experts;
  const Router router(experts);
  await_previous_kernel();
  admit_next_kernel();
  const int begin = blockIdx.x * ranking.chunk_routes;
  router.count(ranking, begin, lesser(begin + ranking.chunk_routes, ranking.routes.count()), begin);
  for (int expert = threadIdx.x; expert < experts; expert += kPassThreads) {
    ranking.histograms[blockIdx.x * experts + expert] = router.total(expert);
  }
}

__global__ void __launch_bounds__(kPassThreads) plan_rows(const __grid_constant__ PlanParams params) {
  const Router router(params.ranking.routes.experts);
  await_previous_kernel();
  admit_next_kernel();
  router.count_all(params.ranking, blockIdx.x);
  router.lay_out(params.list, params.joins);
  router.rank(params.ranking, blockIdx.x,
              [&](int route, int expert, int row) { params.route_rows[route] = expert < 0 ? kNoRow : row; });
}

__global__ void __launch_bounds__(kPassThreads) plan_padded(const __grid_constant__ PaddedPlanParams params) {
  const auto& [ranking, plan] = params;
  const Router router(ranking.routes.experts);
  await_previous_kernel();
  admit_next_kernel();
  router.count_all(ranking, blockIdx.x);
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < ranking.routes.experts; expert += kPassThreads) {
    plan.counts[expert] = lesser(router.total(expert), plan.capacity);
  }
  router.rank(ranking, blockIdx.x, [&](int route, int expert, int rank) {
    const int row = expert >= 0 && rank < plan.capacity ? expert * plan.capacity + rank : kNoRow;
    plan.route_rows[route] = row;
    if (row == kNoRow) return;
    plan.row_tokens[row] = route / ranking.top_k;
    plan.row_routes[row] = route;
  });
}

__global__ void __launch_bounds__(kPassThreads) sort_routes(const __grid_constant__ SortParams params) {
  const int experts = params.ranking.routes.experts;
  const Router router(experts);
  await_previous_kernel();
  admit_next_kernel();
  router.count_all(params.ranking, blockIdx.x);
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < experts; expert += kPassThreads) {
    params.counts[expert] = router.total(expert);
  }
  router.rank(params.ranking, blockIdx.x,
              [&](int route, int /*expert*/, int place) { params.places[route] = place; });
}

// For a caller who brings the counts. One block.
__global__ void __launch_bounds__(kPassThreads) list_tiles(const __grid_constant__ ListTilesParams params) {
  const Router router(params.padding.experts);
  await_previous_kernel();
  admit_next_kernel();
  for (int expert = threadIdx.x; expert < params.padding.experts; expert += kPassThreads) {
    router.total(expert) = params.padding.count(expert);
  }
  __syncthreads();
  router.lay_out(params.list, params.joins);
}

}  // namespace tilesieve::moe
