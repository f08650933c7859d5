//! Compiles the daemon for the library to embed.

fn main() -> Result<(), space_embed::Error> {
    let protocol = ("space-protocol", std::env::var("DEP_SPACE_PROTOCOL_ROOT")?.into());
    space_embed::build("space-guestd", "src/daemon/main.rs", &[protocol])
}
