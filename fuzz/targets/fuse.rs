#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| sbx_workspace::server::fuzz::drive(data));
