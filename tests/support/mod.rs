//! What `tests/sbx`, `tests/slow` and the benchmark share.

#![allow(dead_code, reason = "each program uses only a part")]

pub mod agent;
pub mod agent_in_tmux;
pub mod editor;
pub mod example;
pub mod leaks;
pub mod mock;
pub mod model;
pub mod nested_kvm;
pub mod private_cache;
pub mod pty;
pub mod python;
pub mod registry;
pub mod rig;
pub mod services;
pub mod shared;
pub mod tmux;
