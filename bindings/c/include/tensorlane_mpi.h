// Joins tensorlane through an MPI communicator, from C or C++.
//
// The library links no MPI. This header is compiled with the program, so it suits whichever MPI that uses.

#ifndef TENSORLANE_MPI_H
#define TENSORLANE_MPI_H

#include <limits.h>

#include <mpi.h>

#include "tensorlane.h"

#ifdef __cplusplus
#define TL_MPI_CAST(type, value) static_cast<type>(value)
#define TL_MPI_NULL nullptr
extern "C" {
#else
#define TL_MPI_CAST(type, value) ((type)(value))
#define TL_MPI_NULL NULL
#endif

// A tl_all_gather_fn whose context points to a communicator.
static inline int tl_mpi_all_gather(const void *ours, void *all, size_t size, void *context) {
    if (size > INT_MAX) {
        return MPI_ERR_COUNT;
    }
    int count = TL_MPI_CAST(int, size);
    return MPI_Allgather(ours, count, MPI_BYTE, all, count, MPI_BYTE, *TL_MPI_CAST(MPI_Comm *, context));
}

// Makes a world with the ranks and the size of `comm`. It is a collective call on `comm`, and uses MPI only on this
// thread and only until it returns. The world may outlive the communicator, and MPI itself.
//
// If one rank's settings are wrong, the call fails on all. A wrong argument fails only the rank that gave it, which
// then has not taken part.
static inline tl_status tl_join_mpi(MPI_Comm comm, tl_world **world) {
    if (!world) {
        return tl_refuse("tl_join_mpi: world is NULL");
    }
    *world = TL_MPI_NULL;

    // MPI would abort the job for each of these.
    int is_initialized = 0;
    int is_finalized = 0;
    int is_inter = 0;
    if (MPI_Initialized(&is_initialized) != MPI_SUCCESS || !is_initialized) {
        return tl_refuse("tl_join_mpi: MPI is not initialised; call MPI_Init first");
    }
    if (MPI_Finalized(&is_finalized) != MPI_SUCCESS || is_finalized) {
        return tl_refuse("tl_join_mpi: MPI has been finalised; join before MPI_Finalize");
    }
    if (comm == MPI_COMM_NULL) {
        return tl_refuse("tl_join_mpi: comm is MPI_COMM_NULL");
    }

    int rank = 0;
    int size = 0;
    if (MPI_Comm_test_inter(comm, &is_inter) != MPI_SUCCESS || MPI_Comm_rank(comm, &rank) != MPI_SUCCESS ||
        MPI_Comm_size(comm, &size) != MPI_SUCCESS) {
        return tl_refuse("tl_join_mpi: comm is not a valid communicator");
    }
    if (is_inter) {
        return tl_refuse("tl_join_mpi: comm is an intercommunicator; merge it with MPI_Intercomm_merge first");
    }
    return tl_join_with_all_gather(rank, size, tl_mpi_all_gather, &comm, world);
}

#ifdef __cplusplus
}  // extern "C"
#endif

#undef TL_MPI_CAST
#undef TL_MPI_NULL

#endif  // TENSORLANE_MPI_H
