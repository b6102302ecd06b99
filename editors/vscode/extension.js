// Starts `optdsl lsp` for .opt files. Highlighting comes from the grammar, and works without any of this.

const { execFile } = require("node:child_process");
const { promisify } = require("node:util");
const vscode = require("vscode");

const SETTING = "optdsl.serverCommand";

let client;
let restarts = Promise.resolve();

function activate(context) {
  // One restart waits for the last, so that two servers never run.
  const restart = () => (restarts = restarts.then(stop).then(() => start(context)).catch(complain));
  context.subscriptions.push(
    vscode.commands.registerCommand("optdsl.restartServer", restart),
    vscode.workspace.onDidGrantWorkspaceTrust(restart),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration(SETTING) && restart()),
  );
  return restart();
}

async function start(context) {
  // A folder's settings can name any program, so none is run until the user trusts the folder.
  if (!vscode.workspace.isTrusted) {
    return;
  }
  const { LanguageClient } = clientLibrary(context);
  const [command, ...args] = vscode.workspace.getConfiguration().get(SETTING);
  const options = { cwd: vscode.workspace.workspaceFolders?.find(({ uri }) => uri.scheme === "file")?.uri.fsPath };
  try {
    await promisify(execFile)(command, [...args, "--check"], { ...options, timeout: 60_000 });
  } catch (error) {
    const said = error.stderr?.trim().replace(/^optdsl: error: /, "");
    const cause = error.code === "ENOENT" ? `'${command}' was not found` : said || error.message;
    throw new Error(`${cause}. The setting ${SETTING} says which command to run.`);
  }
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "optdsl" }));
  client = new LanguageClient("optdsl", "optdsl", { command, args, options }, { documentSelector });
  await client.start();
}

function clientLibrary(context) {
  try {
    return require("vscode-languageclient/node");
  } catch (error) {
    throw error.code === "MODULE_NOT_FOUND" ? new Error(`run 'npm install' in ${context.extensionPath}.`) : error;
  }
}

async function stop() {
  const stopping = client;
  client = undefined;
  if (stopping?.isRunning()) {
    await stopping.dispose();
  }
}

function complain(error) {
  vscode.window
    .showWarningMessage(`optdsl's language server did not start: ${error.message}`, "Open Settings")
    .then((choice) => choice && vscode.commands.executeCommand("workbench.action.openSettings", SETTING));
}

module.exports = { activate, deactivate: stop };
