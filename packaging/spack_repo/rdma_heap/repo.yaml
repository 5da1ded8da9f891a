repo:
  namespace: rdma_heap
  api: v2.2
