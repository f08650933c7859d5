//! Compiles a package's program as a static executable, from its build script, for its library to embed.
//!
//! Stable Cargo cannot depend on a binary, so this runs a second, offline Cargo on a manifest
//! written to `OUT_DIR`. That manifest lists only what the library itself depends on, which the
//! outer build has therefore downloaded. In there the library has the feature `inside-program`.
//!
//! The Rust interface serves the other SPACE crates and changes with them.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Why a build has failed.
pub type Error = Box<dyn std::error::Error>;

/// Builds `main`, which is a path in the package, as the file `program` in `OUT_DIR`.
///
/// `siblings` has the name and the directory of each package of this workspace that it depends on.
pub fn build(program: &str, main: &str, siblings: &[(&str, PathBuf)]) -> Result<(), Error> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let embedded = out.join(program);
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"inside-program\"))");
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

    let project = out.join("project");
    fs::create_dir_all(&project)?;
    for (name, directory) in siblings {
        println!("cargo::rerun-if-changed={}", directory.join("src").display());
        println!("cargo::rerun-if-changed={}", directory.join("Cargo.toml").display());
        fs::create_dir_all(project.join(name))?;
        fs::write(project.join(name).join("Cargo.toml"), sibling_manifest(name, directory)?)?;
    }
    fs::write(project.join("Cargo.toml"), manifest(program, main, siblings)?)?;
    // The program gets the versions that the outer project has locked, where it has a lock file.
    let package = format!("{:?}", env::var("CARGO_PKG_NAME")?);
    let mut locks = out.ancestors().filter_map(|it| fs::read_to_string(it.join("Cargo.lock")).ok());
    if let Some(lock) = locks.find(|lock| lock.contains(&package)) {
        fs::write(project.join("Cargo.lock"), lock)?;
    }

    let target = env::var("TARGET")?;
    if !cargo(&target)?.current_dir(&project).status()?.success() {
        return Err(format!(
            "{program} did not build; it needs the static C library \
             (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
        )
        .into());
    }
    fs::copy(project.join("target").join(target).join("release").join(program), embedded)?;
    Ok(())
}

fn cargo(target: &str) -> Result<Command, Error> {
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--offline", "--release", "--target", target, "--target-dir", "target"]);
    // The outer build's lints, sanitizers and profile are not meant for the program.
    let outer = ["CARGO_PROFILE_", "CARGO_FEATURE_", "CARGO_CFG_", "CARGO_UNSTABLE_"];
    for (name, _) in env::vars_os() {
        if outer.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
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
    Ok(cargo)
}

/// The manifest of a sibling without what it inherits, and without other systems' dependencies.
fn sibling_manifest(name: &str, package: &Path) -> Result<String, Error> {
    let own: toml::Table = fs::read_to_string(package.join("Cargo.toml"))?.parse()?;
    let mut dependencies: toml::Table = own["dependencies"].clone().try_into()?;
    let on_linux = own["target"][r#"cfg(target_os = "linux")"#]["dependencies"].clone();
    dependencies.extend(on_linux.try_into::<toml::Table>()?);
    let version = env::var("CARGO_PKG_VERSION")?;
    let library = package.join("src/lib.rs").to_string_lossy().into_owned();
    let manifest = toml::toml! {
        dependencies = dependencies
        [package]
        name = name
        version = version
        edition = "2024"
        [lib]
        path = library
    };
    Ok(manifest.to_string())
}

fn manifest(program: &str, main: &str, siblings: &[(&str, PathBuf)]) -> Result<String, Error> {
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let own: toml::Table = fs::read_to_string(package.join("Cargo.toml"))?.parse()?;
    let mut dependencies = own["dependencies"].clone();
    for &(name, _) in siblings {
        dependencies[name] = toml::toml! { path = name }.into();
    }
    let name = env::var("CARGO_PKG_NAME")?;
    let version = env::var("CARGO_PKG_VERSION")?;
    let source = |path: &str| package.join(path).to_string_lossy().into_owned();
    let library = source("src/lib.rs");
    let main = source(main);
    let manifest = toml::toml! {
        dependencies = dependencies
        [workspace]
        [package]
        name = name
        version = version
        edition = "2024"
        [features]
        default = ["inside-program"]
        inside-program = []
        [lib]
        path = library
        [[bin]]
        name = program
        path = main
        [profile.release]
        lto = true
        codegen-units = 1
        panic = "abort"
        strip = true
    };
    Ok(manifest.to_string())
}
