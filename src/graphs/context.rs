//! What an eager context shares with the calls and the handles that it makes.

use tensorlane_master::eager;

use crate::Server;
use crate::wait::WaitOptions;

#[derive(Clone)]
pub struct Context {
    pub calls: eager::Eager,
    pub wait_options: WaitOptions,
    /// It is kept so that it does not stop.
    pub _server: Server,
}
