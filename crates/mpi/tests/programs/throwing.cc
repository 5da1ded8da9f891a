// An error handler that throws, as MPI::ERRORS_THROW_EXCEPTIONS does. Each error must reach its `catch`.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <cstdio>
#include <mpi.h>

static void throw_code(MPI_Comm *, int *code, ...) { throw *code; }

template <typename Call> static void expect(const char *what, int wanted, Call call) {
    try {
        call();
    } catch (int code) {
        int found;
        MPI_Error_class(code, &found);
        if (found == wanted) std::printf("caught %s\n", what);
    }
}

int main() {
    MPI_Errhandler handler;
    char *block;
    MPI_Init(nullptr, nullptr);
    MPI_Comm_create_errhandler(throw_code, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    MPI_Errhandler_free(&handler);

    expect("a negative size", MPI_ERR_ARG, [&] { MPI_Alloc_mem(-1, MPI_INFO_NULL, &block); });
    expect("no memory", MPI_ERR_NO_MEM, [&] { MPI_Alloc_mem(MPI_Aint{1} << 60, MPI_INFO_NULL, &block); });
    MPI_Alloc_mem(64, MPI_INFO_NULL, &block);
    expect("a wrong base", MPI_ERR_BASE, [&] { MPI_Free_mem(block + 1); });
    MPI_Free_mem(block);
    return MPI_Finalize();
}
