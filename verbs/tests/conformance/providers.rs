//! The providers. One line enrols each in every case.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tensorlane_base::settings::Faults;
use tensorlane_transport::{Shm, Tcp};
use tensorlane_verbs::{ibv, roce};

use crate::harness::settings;
use crate::skip::has_rdma;

const IPV4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const IPV6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

enrol!(shm, |rank, max_read| Box::new(Shm::new(rank, max_read).unwrap()));
enrol!(
    verbs,
    |rank, max_read| Box::new(ibv::provider(rank, &settings(max_read)).unwrap()),
    has_rdma()
);
enrol!(tcp, |rank, max_read| Box::new(Tcp::new(rank, IPV4, &settings(max_read)).unwrap()));
enrol!(soft_roce, |rank, max_read| {
    Box::new(roce::provider(rank, IPV4, &settings(max_read)).unwrap())
});
enrol!(tcp_over_ipv6, |rank, max_read| Box::new(
    Tcp::new(rank, IPV6, &settings(max_read)).unwrap()
));
enrol!(soft_roce_over_a_bad_ipv6_network, |rank, max_read| {
    let mut settings = settings(max_read);
    let faults =
        Faults { drop: 0.01, duplicate: 0.01, reorder: 0.01, delay: 0.001, corrupt: 0.01, seed: 1 };
    settings.soft_roce.faults = Some(faults);
    settings.rdma.mtu = 1024;
    Box::new(roce::provider(rank, IPV6, &settings).unwrap())
});
