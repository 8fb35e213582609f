package tandem.example;

import io.grpc.Context;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.MetadataUtils;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.concurrent.TimeUnit;
import tandem.v1.Constraint;
import tandem.v1.GenerateRequest;
import tandem.v1.GenerateResponse;
import tandem.v1.GenerationConfig;
import tandem.v1.GenerationServiceGrpc;
import tandem.v1.GenerationServiceGrpc.GenerationServiceBlockingStub;
import tandem.v1.Output;
import tandem.v1.OutputOptions;
import tandem.v1.Prompt;
import tandem.v1.TokenIds;

/** Streams, runs a beam search, keeps a thought apart, sets a deadline, cancels, and handles an error. */
public final class Tour {
  // An empty list of end tokens keeps the model writing.
  private static final GenerateRequest LONG_REQUEST =
      request(GenerationConfig.newBuilder().setMaxNewTokens(200).setEosTokenId(TokenIds.getDefaultInstance()));

  private Tour() {}

  public static void main(String[] arguments) throws InterruptedException {
    String target = arguments.length > 0 ? arguments[0] : "127.0.0.1:50051";
    ManagedChannel channel =
        ManagedChannelBuilder.forTarget(target).usePlaintext().maxInboundMessageSize(256 << 20).build();
    try {
      GenerationServiceBlockingStub client = withKey(GenerationServiceGrpc.newBlockingStub(channel));
      stream(client);
      beamSearch(client);
      think(client);
      setDeadline(client);
      cancelEarly(client);
      handleError(client);
    } finally {
      channel.shutdownNow().awaitTermination(5, TimeUnit.SECONDS);
    }
  }

  private static GenerationServiceBlockingStub withKey(GenerationServiceBlockingStub client) {
    String key = System.getenv("TANDEM_API_KEY");
    if (key == null) {
      return client;
    }
    Metadata headers = new Metadata();
    headers.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + key);
    return client.withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers));
  }

  private static GenerateRequest request(GenerationConfig.Builder config) {
    Prompt.Builder prompt = Prompt.newBuilder().setText("The capital of France is");
    return GenerateRequest.newBuilder().setPrompt(prompt).setConfig(config).build();
  }

  private static void stream(GenerationServiceBlockingStub client) {
    List<Integer> tokens = new ArrayList<>();
    Iterator<GenerateResponse> chunks =
        client.generateStream(request(GenerationConfig.newBuilder().setMaxNewTokens(12)));
    while (chunks.hasNext()) {
      for (Output output : chunks.next().getOutputsList()) {
        System.out.print(output.getText());
        tokens.addAll(output.getTokenIdsList());
      }
    }
    System.out.println("\nstream: " + tokens);
  }

  private static void beamSearch(GenerationServiceBlockingStub client) {
    GenerationConfig.Builder config =
        GenerationConfig.newBuilder().setMaxNewTokens(12).setNumBeams(4).setNumReturnSequences(2);
    for (Output output : client.generate(request(config)).getOutputsList()) {
      System.out.println("beam " + output.getIndex() + ": " + output.getTokenIdsList());
    }
  }

  // The prompt opens a thought, a budget closes it, and the constraint holds only what follows.
  private static void think(GenerationServiceBlockingStub client) {
    Constraint.Builder yesOrNo = Constraint.newBuilder().setRegex("yes|no");
    GenerateResponse response = client.generate(GenerateRequest.newBuilder()
        .setPrompt(Prompt.newBuilder().setText("Is 91 prime? <think>"))
        .setConfig(GenerationConfig.newBuilder().setMaxReasoningTokens(8).setConstraint(yesOrNo))
        .setOutput(OutputOptions.newBuilder().setSeparateReasoning(true))
        .build());
    Output output = response.getOutputs(0);
    System.out.println("reasoning: " + output.getReasoning());
    System.out.printf("answer: %s, after %d tokens%n", output.getText(), response.getUsage().getReasoningTokens());
  }

  private static void setDeadline(GenerationServiceBlockingStub client) {
    try {
      client.withDeadlineAfter(5, TimeUnit.MILLISECONDS).generate(LONG_REQUEST);
    } catch (StatusRuntimeException error) {
      expect(Status.Code.DEADLINE_EXCEEDED, error);
      System.out.println("deadline: exceeded");
    }
  }

  private static void cancelEarly(GenerationServiceBlockingStub client) {
    // Closing the context cancels the calls made within it, which frees the server's work.
    try (Context.CancellableContext context = Context.current().withCancellation()) {
      context.run(() -> client.generateStream(LONG_REQUEST).next());
    }
    System.out.println("cancel: after the first chunk");
  }

  private static void handleError(GenerationServiceBlockingStub client) {
    try {
      client.generate(request(GenerationConfig.newBuilder().setNumBeams(-1)));
    } catch (StatusRuntimeException error) {
      expect(Status.Code.INVALID_ARGUMENT, error);
      System.out.println("invalid: " + error.getStatus().getDescription());
    }
  }

  private static void expect(Status.Code code, StatusRuntimeException error) {
    if (error.getStatus().getCode() != code) {
      throw error;
    }
  }
}
