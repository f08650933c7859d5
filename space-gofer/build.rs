//! Compiles the server for the library to embed.

fn main() -> Result<(), space_embed::Error> {
    space_embed::build("space-goferd", "src/server/main.rs", &[])
}
