//! Tells the build script of `space-guest` where this package is, so that it can compile the daemon.

fn main() {
    println!("cargo::metadata=root={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
}
