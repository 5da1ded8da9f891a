/* PETSc takes a few steps of CG with algebraic multigrid on a slab, which two ranks split across its wide face. */
#include <petscdmda.h>
#include <petscksp.h>

static PetscErrorCode assemble(DM grid, Mat matrix) {
    DMDALocalInfo part;
    PetscScalar weights[7] = {6, -1, -1, -1, -1, -1, -1};
    PetscCall(DMDAGetLocalInfo(grid, &part));
    for (PetscInt k = part.zs; k < part.zs + part.zm; k++)
        for (PetscInt j = part.ys; j < part.ys + part.ym; j++)
            for (PetscInt i = part.xs; i < part.xs + part.xm; i++) {
                MatStencil near[7] = {{k, j, i, 0}};
                PetscInt count = 1, at[3] = {k, j, i}, ends[3] = {part.mz, part.my, part.mx};
                for (int side = 0; side < 6; side++) {
                    PetscInt to[3] = {k, j, i}, axis = side / 2;
                    to[axis] = at[axis] + (side % 2 ? 1 : -1);
                    if (to[axis] >= 0 && to[axis] < ends[axis]) near[count++] = (MatStencil){to[0], to[1], to[2], 0};
                }
                PetscCall(MatSetValuesStencil(matrix, 1, near, count, near, weights, INSERT_VALUES));
            }
    PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    return MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY);
}

int main(int count, char **words) {
    DM grid;
    Mat matrix;
    Vec load, solution;
    KSP solver;
    PetscReal norm;
    PetscCall(PetscInitialize(&count, &words, NULL, NULL));
    PetscCall(DMDACreate3d(PETSC_COMM_WORLD, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DMDA_STENCIL_STAR,
                           80, 80, 4, 1, 1, 2, 1, 1, NULL, NULL, NULL, &grid));
    PetscCall(DMSetUp(grid));
    PetscCall(DMCreateMatrix(grid, &matrix));
    PetscCall(assemble(grid, matrix));
    PetscCall(MatCreateVecs(matrix, &solution, &load));
    PetscCall(VecSet(load, 1));
    PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
    PetscCall(KSPSetOperators(solver, matrix, matrix));
    PetscCall(KSPSetFromOptions(solver));
    PetscCall(KSPSolve(solver, load, solution));
    PetscCall(VecNorm(solution, NORM_2, &norm));
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "result %.6e\n", (double)norm));
    return PetscFinalize();
}
