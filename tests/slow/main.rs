//! Tests that take minutes each under emulation, such as those that install a whole agent or toolchain in a guest.

#[allow(dead_code)]
#[path = "../sbx/laboratory.rs"]
mod laboratory;
#[allow(dead_code)]
#[path = "../sbx/mock.rs"]
mod mock;
#[path = "../sbx/model.rs"]
mod model;
#[path = "../sbx/python.rs"]
mod python;
#[allow(dead_code)]
#[path = "../sbx/registry.rs"]
mod registry;
#[allow(dead_code)]
#[path = "../sbx/rig.rs"]
mod rig;
#[path = "../sbx/script.rs"]
mod script;
#[path = "../sbx/services.rs"]
mod services;

mod agents;
mod api;
mod databases;
mod examples;
mod hosts;
mod images;
mod lifecycle;
mod packages;
mod soak;
mod toolchains;
mod vmm;
mod workspace;
