mod protocol;
mod simulator;
mod wire;
