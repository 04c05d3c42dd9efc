// A destination need not be initialised, so describing one must draw no warning.

#include <tensorlane.h>

tl_status receive(tl_world *world, int source) {
    double scalar;
    double vector[4];
    double strided[4];
    double matrix[4];
    double records[4];
    tl_array arrays[] = {
        tl_scalar(&scalar, TL_FLOAT64),
        tl_vector(vector, TL_FLOAT64, 4),
        tl_strided(strided, TL_FLOAT64, 2, 2),
        tl_matrix(matrix, TL_FLOAT64, 2, 2, 2),
        tl_records(records, 2, 16),
    };
    return tl_recv(world, source, "x", &arrays[source]);
}
