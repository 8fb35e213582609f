// Streams, runs a beam search, keeps a thought apart, sets a deadline, cancels, and handles an error.
import { Status, TandemClient, TandemError } from "tandem-client";

const client = new TandemClient(process.argv[2], { apiKey: process.env.TANDEM_API_KEY });
const prompt = { text: "The capital of France is" };
// An empty list of end tokens keeps the model writing.
const long = { prompt, config: { maxNewTokens: 200, eosTokenId: { ids: [] } } };

const tokens: number[] = [];
for await (const chunk of client.stream({ prompt, config: { maxNewTokens: 12 } })) {
  for (const output of chunk.outputs) {
    process.stdout.write(output.text);
    tokens.push(...output.tokenIds);
  }
}
console.log(`\nstream: [${tokens.join(", ")}]`);

const beams = await client.generate({ prompt, config: { maxNewTokens: 12, numBeams: 4, numReturnSequences: 2 } });
for (const output of beams.outputs) {
  console.log(`beam ${output.index}: [${output.tokenIds.join(", ")}]`);
}

// The prompt opens a thought, a budget closes it, and the constraint holds only what follows.
const { outputs, usage } = await client.generate({
  prompt: { text: "Is 91 prime? <think>" },
  config: { maxReasoningTokens: 8, constraint: { regex: "yes|no" } },
  output: { separateReasoning: true },
});
console.log(`reasoning: ${outputs[0]?.reasoning}`);
console.log(`answer: ${outputs[0]?.text}, after ${usage?.reasoningTokens} tokens`);

try {
  await client.generate(long, { timeoutMs: 5 });
} catch (error) {
  if (!(error instanceof TandemError) || error.code !== Status.DEADLINE_EXCEEDED) throw error;
  console.log("deadline: exceeded");
}

for await (const _ of client.stream(long)) {
  console.log("cancel: after the first chunk");
  break;
}

try {
  await client.generate({ prompt, config: { numBeams: -1 } });
} catch (error) {
  if (!(error instanceof TandemError) || error.code !== Status.INVALID_ARGUMENT) throw error;
  console.log(`invalid: ${error.message}`);
  console.log(`field: ${error.field}`);
}

client.close();
