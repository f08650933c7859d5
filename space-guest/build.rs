//! Compiles the daemon as a static executable for the library to embed.
//!
//! Stable Cargo cannot depend on a binary, so this runs a second, offline Cargo on a manifest
//! written to `OUT_DIR`. That manifest lists only what the library itself depends on, which the
//! outer build has therefore downloaded.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let embedded = out.join("space-guestd");
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"inside-daemon\"))");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    // Neither makes a program that could run.
    if env::var_os("DOCS_RS").is_some() || cfg!(clippy) {
        return Ok(fs::write(embedded, [])?);
    }
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("SPACE runs on Linux only".into());
    }

    let project = out.join("daemon");
    let protocol = PathBuf::from(env::var("DEP_SPACE_PROTOCOL_ROOT")?);
    println!("cargo::rerun-if-changed={}", protocol.join("src").display());
    println!("cargo::rerun-if-changed={}", protocol.join("Cargo.toml").display());
    fs::create_dir_all(project.join("protocol"))?;
    fs::write(project.join("protocol/Cargo.toml"), protocol_manifest(&protocol)?)?;
    fs::write(project.join("Cargo.toml"), manifest(Path::new(&env::var("CARGO_MANIFEST_DIR")?))?)?;
    // The daemon gets the versions that the outer project has locked, where it has a lock file.
    let locks = out.ancestors().filter_map(|dir| fs::read_to_string(dir.join("Cargo.lock")).ok());
    if let Some(lock) = locks.into_iter().find(|lock| lock.contains("\"space-guest\"")) {
        fs::write(project.join("Cargo.lock"), lock)?;
    }

    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--offline", "--release", "--target", &target, "--target-dir", "target"]);
    // The outer build's lints, sanitizers and profile are not meant for the daemon.
    let outer = ["CARGO_PROFILE_", "CARGO_FEATURE_", "CARGO_CFG_", "CARGO_UNSTABLE_"];
    for (name, _) in env::vars_os() {
        if outer.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
        .current_dir(&project)
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        .env("CARGO_BUILD_BUILD_DIR", "target")
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
        );
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        let name = target.to_uppercase().replace('-', "_");
        cargo.env(format!("CARGO_TARGET_{name}_LINKER"), linker);
    }
    if !cargo.status()?.success() {
        return Err("the guest daemon did not build; it needs the static C library \
                    (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
            .into());
    }
    fs::copy(project.join("target").join(target).join("release/space-guestd"), embedded)?;
    Ok(())
}

/// The manifest of `space-protocol` without what it inherits, and without other systems' dependencies.
fn protocol_manifest(package: &Path) -> Result<String, Box<dyn Error>> {
    let own: toml::Table = fs::read_to_string(package.join("Cargo.toml"))?.parse()?;
    let mut dependencies: toml::Table = own["dependencies"].clone().try_into()?;
    let on_linux = own["target"][r#"cfg(target_os = "linux")"#]["dependencies"].clone();
    dependencies.extend(on_linux.try_into::<toml::Table>()?);
    let version = env::var("CARGO_PKG_VERSION")?;
    let library = package.join("src/lib.rs").to_string_lossy().into_owned();
    let manifest = toml::toml! {
        dependencies = dependencies
        [package]
        name = "space-protocol"
        version = version
        edition = "2024"
        [lib]
        path = library
    };
    Ok(manifest.to_string())
}

fn manifest(package: &Path) -> Result<String, Box<dyn Error>> {
    let own: toml::Table = fs::read_to_string(package.join("Cargo.toml"))?.parse()?;
    let mut dependencies = own["dependencies"].clone();
    dependencies["space-protocol"] = toml::toml! { path = "protocol" }.into();
    let version = env::var("CARGO_PKG_VERSION")?;
    let source = |path: &str| package.join(path).to_string_lossy().into_owned();
    let library = source("src/lib.rs");
    let daemon = source("src/daemon/main.rs");
    let manifest = toml::toml! {
        dependencies = dependencies
        [workspace]
        [package]
        name = "space-guest"
        version = version
        edition = "2024"
        [features]
        default = ["inside-daemon"]
        inside-daemon = []
        [lib]
        path = library
        [[bin]]
        name = "space-guestd"
        path = daemon
        [profile.release]
        lto = true
        codegen-units = 1
        panic = "abort"
        strip = true
    };
    Ok(manifest.to_string())
}
