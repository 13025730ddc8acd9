//! Tests of the real binary. Most boot a real guest, under emulation; only remote services are mocked.

mod agents;
mod clone;
mod commands;
mod confinement;
mod essentials;
mod guard;
mod lab;
mod laboratory;
mod lifecycle;
mod mock;
mod model;
mod network;
mod pty;
mod refusals;
mod rig;
mod terminal;
mod undo;
mod visibility;
mod workspace;
