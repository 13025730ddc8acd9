#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| sbx_vmm::kvm::fuzz::drive(data));
