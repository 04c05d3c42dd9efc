//! The calls of librdmacm, for reliable connections.

mod addrinfo;
mod connect;
mod endpoint;
mod events;
mod id;
mod queues;
mod resolve;
mod sockaddr;
