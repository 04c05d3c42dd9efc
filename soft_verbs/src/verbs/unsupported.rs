//! The calls that this device refuses. Each must be defined, or the real library's would take our
//! objects for its own. None reads its arguments.

use std::ffi::{c_int, c_void};

use crate::refusal::{or_errno, or_minus_one, or_null, refusal};

macro_rules! refuse {
    ($how:ident -> $result:ty { $($name:ident: $what:literal,)* }) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $how(stringify!($name), || Err(refusal!(EOPNOTSUPP, "the device has no {}", $what)))
        }
    )*};
}

refuse!(or_null -> *mut c_void {
    ibv_import_device: "objects that processes share",
    ibv_import_pd: "objects that processes share",
    ibv_import_mr: "objects that processes share",
    ibv_import_dm: "memory of its own",
    ibv_reg_dmabuf_mr: "access to a dma-buf",
    ibv_reg_mr_ex: "extended registration",
    ibv_alloc_dmah: "DMA handles",
    ibv_alloc_buf: "buffers of its own",
    ibv_reg_buf_mr: "buffers of its own",
    ibv_create_comp_cntr: "completion counters",
});

refuse!(or_errno -> c_int {
    ibv_attach_mcast: "multicast",
    ibv_detach_mcast: "multicast",
    ibv_query_ece: "enhanced connection establishment",
    ibv_set_ece: "enhanced connection establishment",
    _ibv_query_comp_cntr_caps: "completion counters",
    ibv_resolve_eth_l2_from_gid: "Ethernet addresses",
});

refuse!(or_minus_one -> c_int {
    rdma_join_multicast: "multicast",
    rdma_join_multicast_ex: "multicast",
    rdma_leave_multicast: "multicast",
    rdma_set_local_ece: "enhanced connection establishment",
    rdma_resolve_addrinfo: "asynchronous name resolution",
    rdma_query_addrinfo: "asynchronous name resolution",
    rdma_write_cm_event: "events that a program writes",
    rsocket: "rsockets",
});

/// Nothing can have been imported, so there is nothing to undo.
macro_rules! ignore {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

ignore!(ibv_unimport_pd, ibv_unimport_mr, ibv_unimport_dm);
