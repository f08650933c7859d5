//! The chart and the controller, on a real API server. With no kubelet, this test runs the command
//! line of each workload itself.

use std::{path::Path, process::Command, sync::Arc};

use serde_json::Value;
use space_sandbox::{ErrorKind::NotFound, Result, State};
use space_testbed::{Kubernetes, Service};

use crate::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");
const RESOURCES: &str = "
apiVersion: space.internal/v1
kind: Sandbox
metadata: {name: analyst}
spec:
  template: tools
  env: {GREETING: hello}
  policy: {allow: [{host: api.example.test}]}
---
apiVersion: space.internal/v1
kind: SandboxPool
metadata: {name: tools}
spec: {template: tools, size: 1, max: 2, warm: 'true'}
---
apiVersion: space.internal/v1
kind: SandboxTemplate
metadata: {name: tools}
spec:
  image: debian
  run: [echo built > /note]
  start: touch /started
  ready: test -e /started
  cpus: 1
  memory: 256Mi
  disk: 4Gi
---
apiVersion: space.internal/v1
kind: Sandbox
metadata: {name: from-the-host}
spec: {template: 'tar:/root.tar'}
---
apiVersion: space.internal/v1
kind: Sandbox
metadata: {name: taken}
spec: {template: debian}
---
apiVersion: space.internal/v1
kind: SandboxTemplate
metadata: {name: endless}
spec: {image: debian, run: [sleep 9999]}
";

const VALUES: &str = "image=space,bucket=s3://space/cluster,node.memoryBudget=1Gi";

/// Starts what the first container of a workload would run, on loopback.
fn run(rig: &Rig, server: &Kubernetes, workload: &str, listen: &str) -> Service {
    let described =
        server.run("kubectl", &["get", workload, "--namespace=space", "--output=json"]).unwrap();
    let pod = &serde_json::from_str::<Value>(&described).unwrap()["spec"]["template"]["spec"];
    let cluster = rig.cluster();
    let mut command = Command::new(SPACE);
    let name = workload.replace('/', "-");
    for argument in pod["containers"][0]["args"].as_array().unwrap().iter().flat_map(Value::as_str)
    {
        command.arg(if argument.starts_with("--listen=") { listen } else { argument });
    }
    let variables = pod["containers"][0]["env"].as_array().unwrap().iter();
    command.envs(
        variables.map(|it| (it["name"].as_str().unwrap(), it["value"].as_str().unwrap_or("pod"))),
    );
    command
        .env("SPACE_HOME", cluster.home(&name))
        .env("SPACE_CLUSTER_KEY_FILE", cluster.home("key"));
    command.env("SPACE_DATABASE", cluster.postgres.url()).envs(cluster.s3.options());
    let account = pod["serviceAccountName"].as_str();
    command.envs(account.map(|name| ("KUBECONFIG", server.account("space", name).unwrap())));
    Service::start(command, cluster.home(&format!("{name}.log"))).unwrap()
}

pub(crate) async fn the_chart_installs_and_a_resource_becomes_a_vm(rig: Arc<Rig>) -> Result<()> {
    let server = block_in_place(Kubernetes::start).unwrap();
    let client = &rig.clients[1];
    let attempt =
        |tool, line: &str| block_in_place(|| server.run(tool, &Vec::from_iter(line.split(' '))));
    let kubectl = |line: &str| attempt("kubectl", line).unwrap();
    let install =
        format!("upgrade --install it {CHART} -n space --create-namespace --set {VALUES}");
    let refusal = attempt("helm", &install).unwrap_err().to_string();
    assert!(refusal.contains("in the clear"), "{refusal}");
    for (name, mistake) in [("drainSeconds", "15m"), ("registrysecret", "logins")] {
        let refusal =
            attempt("helm", &format!("{install},control.tlsSecret=tls,node.{name}={mistake}"));
        assert!(refusal.unwrap_err().to_string().contains("schema"), "{name}");
    }
    let all = "control.tlsSecret=tls,node.privileged=true,node.configSecret=more,node.config=#,\
        node.registrySecret=logins,databaseAuthority=rds,imagePullSecrets[0].name=puller,\
        serviceAccountAnnotations.role=bucket";
    attempt("helm", &format!("{install},{all}")).unwrap();
    for workload in ["daemonset/it-node", "deployment/it-control", "deployment/it-controller"] {
        let pod = kubectl(&format!("get {workload} -n space -o jsonpath={{.spec.template.spec}}"));
        let account = workload.split_once('/').unwrap().1;
        for part in ["PGSSLROOTCERT", "\"rds\"", "puller", &format!("AccountName\":\"{account}\"")]
        {
            assert!(pod.contains(part), "{part}: {pod}");
        }
        assert_eq!(pod.contains("DOCKER_CONFIG") && pod.contains("logins"), account == "it-node");
        let role = format!("get sa/{account} -n space -o jsonpath={{.metadata.annotations.role}}");
        assert_eq!(kubectl(&role), "bucket");
    }
    attempt("helm", &format!("{install},control.allowPlainHttp=true")).unwrap();
    assert!(kubectl("get daemonset/it-node -n space -o yaml").contains("devices.kubevirt.io/kvm"));
    for verb in ["get secrets", "create pods", "delete sandboxes"] {
        let answer = attempt(
            "kubectl",
            &format!("auth can-i {verb} --as=system:serviceaccount:space:it-controller"),
        );
        assert!(answer.unwrap_err().to_string().trim_end().ends_with("no"));
    }

    let mut node = run(&rig, &server, "daemonset/it-node", "--listen=127.0.0.1:0");
    let control = run(&rig, &server, "deployment/it-control", "--listen=127.0.0.1:0");
    until(async || {
        client.nodes().list().await.unwrap().iter().any(|it| it.name == "pod" && it.url.is_some())
    })
    .await;
    until(async || control.log().contains("http://127.0.0.1:")).await;
    assert!(block_in_place(|| node.stop(rustix::process::Signal::TERM)), "{}", node.log());
    let mut controller = run(&rig, &server, "deployment/it-controller", "");

    let taken = rig.create("taken").await?;
    block_in_place(|| server.apply(RESOURCES)).unwrap();
    kubectl(
        "wait --for=condition=Ready --timeout=600s sandboxtemplate/tools sandboxpool/tools sandbox/analyst",
    );
    let sandbox = client.sandboxes().get("analyst").await?;
    let info = sandbox.inspect().await?;
    let status =
        kubectl("get sandbox/analyst -o jsonpath={.status.id},{.status.state},{.status.node}");
    assert_eq!(status, format!("{},Running,{}", info.id, info.node.unwrap()));
    let check =
        format!("cat /note /started; echo $GREETING; curl -fso /dev/null https://{API}/echo");
    assert_eq!(sh(&sandbox, &check).await?, "built\nhello");
    assert_eq!(client.pools().list().await?[0].max, 2);
    for (name, reason) in [("from-the-host", "PermissionDenied"), ("taken", "AlreadyExists")] {
        kubectl(&format!(
            "wait sandbox/{name} --timeout=600s --for=jsonpath={{.status.conditions[0].reason}}={reason}"
        ));
    }

    let patch = |spec| {
        attempt("kubectl", &format!(r#"patch sandbox/analyst --type=merge -p {{"spec":{spec}}}"#))
    };
    assert!(patch(r#"{"cpus":2}"#).unwrap_err().to_string().contains("can change"));
    patch(r#"{"state":"Suspended","policy":null}"#).unwrap();
    kubectl("wait sandbox/analyst --timeout=600s --for=jsonpath={.status.state}=Suspended");
    assert_eq!(
        (sandbox.state().await?, sandbox.policy().await?),
        (State::Suspended, Policy::new())
    );

    kubectl("delete sandboxtemplate/endless --timeout=600s");

    // The finalizer holds the resource until a controller has removed the VM.
    sandbox.resume().await?;
    let vmm = format!("/proc/{}", sandbox.inspect().await?.vmm_pid.unwrap());
    controller.kill();
    kubectl("delete space --all --wait=false");
    assert!(kubectl("get sandboxes").contains("analyst") && Path::new(&vmm).exists());
    controller.restart().unwrap();
    until(async || kubectl("get space -o name").is_empty()).await;
    assert!(!Path::new(&vmm).exists());
    assert_eq!((sandbox.state().await?, taken.state().await?), (State::Removed, State::Running));
    assert_fails(client.templates().get("tools").await, NotFound, "no template");
    assert!(client.pools().list().await?.is_empty());
    Ok(())
}

pub(crate) async fn a_machine_is_held_until_its_sandboxes_have_moved(rig: Arc<Rig>) -> Result<()> {
    let server = block_in_place(Kubernetes::start).unwrap();
    let client = &rig.clients[1];
    let attempt =
        |tool, line: &str| block_in_place(|| server.run(tool, &Vec::from_iter(line.split(' '))));
    let kubectl = |line: &str| attempt("kubectl", &format!("-n space {line}")).unwrap();
    let install = format!("install it {CHART} -n space --create-namespace --set {VALUES}");
    attempt("helm", &format!("{install},control.allowPlainHttp=true")).unwrap();
    // What a kubelet and the controller manager would have done.
    kubectl("create serviceaccount default");
    kubectl(
        r#"patch pdb/it-guard --subresource=status --type=merge -p {"status":{"observedGeneration":1,"desiredHealthy":1000000}}"#,
    );
    for number in 1..=3 {
        let machine = format!("{{apiVersion: v1, kind: Node, metadata: {{name: node-{number}}}}}");
        block_in_place(|| server.apply(&format!("---\n{machine}"))).unwrap();
    }

    let mut controller = run(&rig, &server, "deployment/it-controller", "");
    let sandbox = rig.create("tenant").await?;
    sh(&sandbox, "echo in memory > /dev/shm/note").await?;
    let machine = sandbox.inspect().await?.node.unwrap();
    let guard = format!("it-guard-{machine}");
    let guards = |state| kubectl(&format!("get pods -l space.internal/state={state} -o name"));
    until(async || guards("occupied") == format!("pod/{guard}")).await;
    until(async || guards("empty").lines().count() == 2).await;
    kubectl(&format!(
        r#"patch pod/{guard} --subresource=status -p {{"status":{{"phase":"Running"}}}}"#
    ));

    let as_controller = "-n space --as=system:serviceaccount:space:it-controller";
    let refusal =
        |line| attempt("kubectl", &format!("{as_controller} {line}")).unwrap_err().to_string();
    kubectl("run other --image=space");
    assert!(refusal("run evil --image=space --command -- sh").contains("and nothing else"));
    assert!(refusal("delete pod/other --wait=false").contains("only guards"));

    // The guard of a node that is gone holds its machine for the grace period, unless it was empty.
    for state in ["occupied", "empty"] {
        let labels = format!("space.internal/guard=it-guard,space.internal/state={state}");
        let spec = format!(r#"{{"spec":{{"nodeName":"lost-{state}"}}}}"#);
        kubectl(&format!("run it-guard-lost-{state} --image=space -l {labels} --overrides={spec}"));
    }
    let grace = "get pod/it-guard-lost-occupied -o jsonpath={.metadata.deletionGracePeriodSeconds}";
    until(async || kubectl(grace) == "30" && !guards("empty").contains("lost")).await;

    // With no controller to move the sandbox, the machine stays.
    controller.kill();
    let drain = |timeout| attempt("kubectl", &format!("drain {machine} --timeout={timeout}"));
    let refused = drain("3s").unwrap_err().to_string();
    assert!(refused.contains("disruption budget"), "{refused}");
    assert_eq!(sandbox.inspect().await?.node.unwrap(), machine);
    controller.restart().unwrap();
    drain("600s").unwrap();
    let node =
        async || client.nodes().list().await.unwrap().into_iter().find(|it| it.name == machine);
    let drained = node().await.unwrap();
    assert_eq!((drained.draining, drained.sandboxes, drained.local_checkpoints), (true, 0, 0));
    assert_eq!(sh(&sandbox, "cat /dev/shm/note").await?, "in memory");

    kubectl(&format!("uncordon {machine}"));
    until(async || guards("empty").contains(&guard)).await;
    assert!(!node().await.unwrap().draining);
    kubectl(&format!("taint node {machine} ToBeDeletedByClusterAutoscaler=1:NoSchedule"));
    until(async || node().await.unwrap().draining).await;
    controller.kill();
    client.nodes().admit(&machine).await
}
