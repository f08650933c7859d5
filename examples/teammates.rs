//! Two agents share a project and a notebook, and one hands its sandbox to the other.
//!
//! Give it any image that has git and curl: `teammates tar:ROOT`.

use anyhow::{Context, Result, bail, ensure};
use space_sandbox::{Permissions, Runtime, Sandbox, Size, Submission};

#[tokio::main]
async fn main() -> Result<()> {
    let image = std::env::args().nth(1).context("name an image, such as tar:debian.tar")?;
    let runtime = Runtime::builder().setup().await?.open().await?;
    let tools = runtime.templates().build("tools").image(image).memory(Size::mib(256)).await?;

    // The operator sets the stage. Bob may change only the docs, and has no notebook of Alice's.
    runtime.workspaces().create("shop").await?;
    let teammate = Permissions::new().workspaces(["shop"]).notebooks(["team"]);
    runtime.agents().set("alice", teammate.clone().notebooks(["team", "alice"])).await?;
    runtime.agents().set("bob", teammate.paths(["docs"])).await?;
    let alice = runtime.agent("alice")?;
    let bob = runtime.agent("bob")?;

    let hers = alice.sandboxes().create(&tools).name("checkout-page").workspace("shop").await?;
    run(&hers, "mkdir docs; echo 'Shipping is free.' > docs/terms").await?;
    println!("alice: {}", hers.submit("Begin the terms").await?);
    let his = bob.sandboxes().create(&tools).workspace("shop").await?;

    println!("\n# Both submit at once, and the later one is merged.");
    run(&hers, "echo 'SHIPPING = 5' > prices.py").await?;
    run(&his, "echo 'Write to us.' > docs/contact").await?;
    let (first, second) =
        tokio::try_join!(hers.submit("Charge for shipping"), his.submit("Add a contact"))?;
    println!("alice: {first}\nbob: {second}");

    println!("\n# Both change one line, and Bob resolves that.");
    run(&hers, "echo 'Shipping costs 5.' > docs/terms").await?;
    run(&his, "echo 'Shipping takes a week.' > docs/terms").await?;
    println!("alice: {}", hers.submit("State the price").await?);
    let rejected @ Submission::Rejected { .. } = his.submit("State the time").await? else {
        bail!("there was no conflict")
    };
    println!("bob: {rejected}");
    ensure!(his.sync().await?.conflicts == ["docs/terms"]);
    run(&his, "echo 'Shipping costs 5, and takes a week.' > docs/terms").await?;
    println!("bob: {}", his.submit("State both").await?);

    println!("\n# What one sandbox has learned, a new one recalls.");
    run(&his, "curl -sX PUT -d 'The carrier needs a week.' space.internal/notes/team/delivery")
        .await?;
    his.remove().await?;
    let fresh = alice.sandboxes().create(&tools).await?;
    ensure!(run(&fresh, "curl -s space.internal/notes?q=carriers").await?.contains("needs a week"));

    println!("\n# Alice hands her sandbox to Bob.");
    alice.notes().put("alice", "margin", "Shipping costs us 2.").await?;
    let grant = hers.hand_off("bob").note("The code is done. Please finish the docs.").await?;
    grant.dropped.iter().for_each(|dropped| println!("dropped: {dropped}"));
    println!("alice: {}", hers.sync().await.err().context("Alice still has it")?);
    let his = bob.sandboxes().get(grant.sandbox).await?;
    println!("bob reads: {}", grant.note.unwrap_or_default());
    ensure!(
        run(&his, "curl -s space.internal/notes/alice/margin").await?.contains("cannot be read")
    );
    run(&his, "echo 'SHIPPING = 0' > prices.py").await?;
    println!("bob: {}", his.submit("Make it free").await.err().context("Bob changed the code")?);

    his.remove().await?;
    runtime.workspaces().remove("shop").await?;
    Ok(runtime.close().await?)
}

async fn run(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout)?;
    print!("$ {line}\n{text}");
    Ok(text)
}
