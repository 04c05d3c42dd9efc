mod device;
mod management;
mod protocol;
mod simulator;
mod wire;
