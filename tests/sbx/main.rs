//! Tests of the real binary. Most boot a real guest, under emulation; only remote services are mocked.

mod agents;
mod clone;
mod commands;
mod company;
mod confinement;
mod essentials;
mod guard;
mod lab;
mod laboratory;
mod lifecycle;
mod mock;
mod model;
mod network;
mod project;
mod pty;
mod pushing;
mod refusals;
mod rig;
mod secrets;
mod services;
mod terminal;
mod undo;
mod visibility;
mod workspace;
